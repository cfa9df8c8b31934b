from rnncheck.cli import main

main()

"""What is audited: cells, networks of them, and their inputs."""

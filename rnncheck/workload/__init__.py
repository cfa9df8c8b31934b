"""What is audited: networks, the sequences that they are fed, and where both come from."""

"""A language model decoded with its recurrent states stored in narrow formats."""

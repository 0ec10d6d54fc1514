"""One module for each command. It is named for the command, and its `register` adds it."""

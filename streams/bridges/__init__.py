"""Following a real scheduler, and telling the log what it does. One folder for each."""

"""From a command's arguments to a checked plan and its workdir."""

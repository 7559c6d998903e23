"""From a user's numpy or PyTorch function to a program."""

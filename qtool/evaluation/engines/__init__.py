"""Runs a finished model in the program that its users will run it in."""

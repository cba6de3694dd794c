"""Merges PEFT adapters into their base models."""

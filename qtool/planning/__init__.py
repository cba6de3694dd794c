"""What goes where, settled from headers alone. Whatever can be refused is refused here."""

"""Renders the model card and the HTML report of an output folder, and the page of `qtool compare`."""

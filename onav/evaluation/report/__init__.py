"""Tables and the page that compare evaluations."""

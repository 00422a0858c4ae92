"""What a new task costs the old one, under a learned prior and under its opponents."""

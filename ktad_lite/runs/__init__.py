"""Running experiments and keeping their results. No result depends on the code in here."""

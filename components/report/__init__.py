"""`report.html`: one page about one run, or about several side by side."""

"""What is made of reports: the page, groups of failures with the rules that they suggest, and `compare`."""

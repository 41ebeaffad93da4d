"""When do DGSAM and SDT beat ERM on real shifts? README.md has the plan."""

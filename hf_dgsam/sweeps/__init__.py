"""Many runs: methods, held-out domains, seeds and trials."""

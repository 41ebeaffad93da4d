"""`fit`: from labelled sites to one model, and to what it will score at the next site."""

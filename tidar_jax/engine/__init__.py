"""`load` and `decode`: from requests to rows of a batch, and back."""

"""What `samebits verify` runs."""

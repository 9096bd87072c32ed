"""Sets workers up on other machines, over SSH."""

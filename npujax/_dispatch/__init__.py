"""`Pass` and its forms, the primitive that chooses among them, and the rules for gradients."""

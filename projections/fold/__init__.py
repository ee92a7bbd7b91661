"""The rules, the facts that they change, and the two projections that apply them."""

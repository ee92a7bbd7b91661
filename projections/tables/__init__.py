"""The tables, and the one way in which a query over them is answered."""

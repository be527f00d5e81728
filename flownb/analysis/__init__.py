"""What source may do: the names that it uses, its summary, and a prediction of its effects."""

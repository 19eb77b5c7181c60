"""Choose an order: generate candidates, and minimise dependency violations and idle cards."""

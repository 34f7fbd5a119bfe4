"""Racing strategies on copies of real inputs, and keeping the winners."""

"""Weight and Experts, and what quantises and shards them."""

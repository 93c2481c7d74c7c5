"""Weight and Experts, and what makes and cuts them."""

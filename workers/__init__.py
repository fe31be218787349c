"""The reference shop: four services, and the order saga that runs across them."""

"""Online click prediction on Kafka with FTRL-Proximal."""

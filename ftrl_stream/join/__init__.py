"""Labels impressions with their clicks. Takes values and returns values."""

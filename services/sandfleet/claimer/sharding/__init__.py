"""What makes a claimer one shard of several: passing requests on, and adding up what the shards know."""

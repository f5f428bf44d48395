"""What a matplotlib figure shows, as the E2B SDKs' `chart`. It is imported with the first figure."""

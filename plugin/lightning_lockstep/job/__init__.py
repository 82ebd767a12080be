"""A job of ranks: how they meet, their process groups, the watchdog, and how they end."""

"""The papers' experiments. Each returns a DataFrame whose `origin` column says where a row comes from."""

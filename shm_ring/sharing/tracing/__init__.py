"""Running one call while noting all that it does. It knows nothing of batchers or processes."""

"""scikit-learn's conventions, with no mathematics."""

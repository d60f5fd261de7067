"""How any result shows itself: tables, figures, progress bars, and widgets in saved notebooks."""

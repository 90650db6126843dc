"""What every route's plan is made from: the problem's sizes, measured rates, and the public summary."""

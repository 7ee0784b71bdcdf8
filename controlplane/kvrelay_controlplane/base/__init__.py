"""What all of the control plane's logic shares: the clock, deadlines, effects and the policy."""

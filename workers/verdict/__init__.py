"""What may be said: the outcome of a trial, the witnesses, and the gate that makes every claim."""

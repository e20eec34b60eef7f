"""What runs inside an agent: the recorder, the run and the effect guard."""

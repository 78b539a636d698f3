class Tracker:
    pass

"""The families that have recurrent layers, alone or beside attention."""

"""What every task is made of: questions, the rows that hold their sources, and the scoring of answers."""

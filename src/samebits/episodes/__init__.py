"""What can be done with a record: showing, replaying, forking and comparing its episodes."""

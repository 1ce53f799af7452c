"""Load Kafka into Hive on Lindorm or any Spark Thrift server, every record exactly once."""

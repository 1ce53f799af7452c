"""The rules of a load. Nothing here imports Airflow or a driver."""

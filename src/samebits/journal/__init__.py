"""The record of requests and answers, and the stored conversations that share its database."""

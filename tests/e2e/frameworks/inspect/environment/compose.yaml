services:
  default:
    image: python:3.11-slim
    environment: {PRODUCT: "42"}

# Made by `python -m deploy.generate` from deploy/helm/forebay and configs/. Edit that.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: forebay
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 201m
    nginx.ingress.kubernetes.io/proxy-buffering: 'off'
    nginx.ingress.kubernetes.io/proxy-read-timeout: '3600'
    nginx.ingress.kubernetes.io/proxy-request-buffering: 'off'
    nginx.ingress.kubernetes.io/proxy-send-timeout: '3600'
spec:
  ingressClassName: nginx
  tls:
  - hosts:
    - forebay.example.com
    secretName: forebay-tls
  rules:
  - host: forebay.example.com
    http:
      paths:
      - path: /
        pathType: Prefix
        backend:
          service:
            name: forebay-serve-svc
            port:
              number: 8000

# examples/greeter, with its plugins in a ConfigMap. See docs/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: greeter-plugins
data:
  hello.py: |
    from hotplug import hookimpl


    @hookimpl
    def greet(name):
        return f"hello {name}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: greeter
spec:
  replicas: 2
  selector:
    matchLabels:
      app: greeter
  template:
    metadata:
      labels:
        app: greeter
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      containers:
        - name: greeter
          image: greeter:dev # built from the Dockerfile beside this file
          imagePullPolicy: IfNotPresent
          command: [hotplug, serve, "app:main", --plugins, /plugins, --require, hello]
          env:
            # A folder inside the volume, because the volume itself belongs to root.
            - name: HOTPLUG_RUNTIME_DIR
              value: /run/hotplug/sockets
          # With --ready a broken update passes, since the last good generation keeps serving.
          startupProbe:
            exec:
              command: [hotplug, health, --ready]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            exec:
              command: [hotplug, health, --ready]
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            # The whole volume: a subPath mount never sees updates.
            - name: plugins
              mountPath: /plugins
              readOnly: true
            - name: runtime
              mountPath: /run/hotplug
      volumes:
        - name: plugins
          configMap:
            name: greeter-plugins
        - name: runtime
          emptyDir:
            medium: Memory

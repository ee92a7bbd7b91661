# All that `resledger bridge kubernetes` needs. Pods' specs can hold secrets in their environment,
# so treat this account as one that can read those.
apiVersion: v1
kind: Namespace
metadata:
  name: resledger
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resledger-bridge
  namespace: resledger
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: resledger-bridge
rules:
  - apiGroups: [""]
    resources: [nodes, pods, resourcequotas]
    verbs: [list, watch]
  # To tell which extended resources a quota also charges to ResourceClaims.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: resledger-bridge
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: resledger-bridge
subjects:
  - kind: ServiceAccount
    name: resledger-bridge
    namespace: resledger

# On a Node, the rollout's account may change only cri-janitor's labels and annotations, and remove its startup taint.
# It needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cri-janitor-rollout
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: the-rollout
      expression: request.userInfo.username == 'system:serviceaccount:cri-janitor:rollout'
  validations:
    - message: the rollout may change only the labels and annotations under cri-janitor/
      expression: >-
        [[object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})],
         [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]].all(pair,
          pair.all(side, side.all(key, key.startsWith('cri-janitor/') ||
            key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
    - message: the rollout may not change a node's owners or finalizers
      expression: >-
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers
    - message: of a node's spec, the rollout may only remove the taint cri-janitor/not-ready
      expression: >-
        [object, oldObject].all(side, dyn(side.spec).all(field, field == 'taints' ||
          field in dyn(object.spec) && field in dyn(oldObject.spec) &&
          dyn(object.spec)[field] == dyn(oldObject.spec)[field])) &&
        object.spec.?taints.orValue([]).all(taint, taint in oldObject.spec.?taints.orValue([])) &&
        oldObject.spec.?taints.orValue([]).all(taint,
          taint.key == 'cri-janitor/not-ready' || taint in object.spec.?taints.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cri-janitor-rollout
spec:
  policyName: cri-janitor-rollout
  validationActions: [Deny]
